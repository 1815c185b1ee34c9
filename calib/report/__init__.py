"""What a command has to tell, as one `Report` that the terminal, a page and W&B each show."""
