-- Checks that the server still has all the calls that it has confirmed to this member.

local calls = call('HGET', PREFIX .. 'member:' .. ME .. ':lanes', 'calls')
return {tonumber(calls) < args.confirmed and 'rolled_back' or 'ok'}
