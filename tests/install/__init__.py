"""Installing as a user would. It downloads the dependencies each time, so it is not part of the suite."""
