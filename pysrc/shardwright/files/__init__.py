"""Reading and writing users' files, and checking what is in them."""
