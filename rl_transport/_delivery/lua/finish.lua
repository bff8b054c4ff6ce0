-- Takes no more new items, and lets readers drain. A repeat changes nothing.

finish()
return {'ok'}
