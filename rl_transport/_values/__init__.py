"""What travels: encoding values, taking them apart, and collating them into batches."""
