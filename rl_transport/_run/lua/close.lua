-- Ends the calling seat as closed or failed. A repeat finds it unseated.

end_seat(ME, state, message, now())
review()
return {'ok'}
