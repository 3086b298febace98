"""`kernelmark run`: the command becomes the user's program, and every Python process in it starts our agent."""
