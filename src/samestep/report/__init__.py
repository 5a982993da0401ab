"""What a run tells people: its log files and the terminal."""
