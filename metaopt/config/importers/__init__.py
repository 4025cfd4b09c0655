"""One module for each tool whose configs we read. Each writes a recipe in our own format."""
