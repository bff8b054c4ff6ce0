"""Request and reply between a `Caller` and `Responder`s, by a Unix socket or through Redis.

A request is not stored data. Its caller holds it until it is answered, and sends it again if it is
lost on the way. So the channel needs no lease, ledger or script for a call.
"""
