"""The cuda carrier: slots in GPU memory, shared by IPC handle.

Each allocation has a segment in shared memory beside it, which holds the handle, the stamps and
pins of the slots, and the host section of each frame.
"""
