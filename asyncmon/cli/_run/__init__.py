"""`asyncmon run`: becoming the user's command, with a hook that tracks each of its Pythons."""
