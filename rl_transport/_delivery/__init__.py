"""What queues, tables and replay buffers share: limits, endings, leases, ranks and exact resume."""
