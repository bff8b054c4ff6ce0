-- Ends the calling member as closed or failed. A repeat is fenced.

end_member(ME, state, message, now())
return {'ok'}
