"""Files that programs outside the sandbox obey, such as git hooks, and the check of each change to them."""
