-- Says who has made the latest restart, as "member rank pid host". Reads only.

return {'ok', state.restarter or false}
