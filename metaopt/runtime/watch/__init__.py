"""Where the time of a running job goes, and which ranks the others wait for."""
