# Output that is still in a buffer would be lost at a timeout.
$| = 1;
