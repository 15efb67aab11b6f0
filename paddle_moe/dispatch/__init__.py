"""Where the experts live, and how tokens get to them and back. Not public."""
