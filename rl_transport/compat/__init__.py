"""Adapters with the names and signatures of other systems' transports, one module for each.

Importing one does not need its host. docs/migration says how to switch, and what differs.
"""
