"""The planner's result, as data and for people."""
