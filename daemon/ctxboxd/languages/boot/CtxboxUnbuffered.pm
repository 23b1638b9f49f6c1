# Output that is still in a buffer would be lost at a timeout.
$| = 1;
# `die` exits with errno, which loading this file must not leave set.
INIT { $! = 0 }
