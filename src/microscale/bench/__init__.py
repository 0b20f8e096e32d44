"""`microscale bench`: error and speed in one table, beside other libraries where installed."""
