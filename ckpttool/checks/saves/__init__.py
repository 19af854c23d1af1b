"""These checks judge a save as a whole, and against its seal and the saves before it."""
