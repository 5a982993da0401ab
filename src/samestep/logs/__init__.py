"""What a run tells people: its log files, the terminal and the trackers."""
