"""How processes are started, and how they find each other."""
