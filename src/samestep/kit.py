"""What the built-in recipes share with the core. They import nothing else of it that users cannot. Internal."""

from samestep.fileio.folders import is_folder, list_files, normal_name, visible_entries

__all__ = ["is_folder", "list_files", "normal_name", "visible_entries"]
