# A standby reads this through BASH_ENV, before bash opens its script.
echo >&3
read -r -u 3 _ || exit
exec 3<&-
unset BASH_ENV
SECONDS=0
