# Output that is still in a buffer would be lost at a timeout.
$stdout.sync = true
