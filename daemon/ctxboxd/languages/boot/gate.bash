# Makes bash a standby. It is read through BASH_ENV, before bash opens its script. It reports on descriptor 3 that
# it is ready, and waits there for a line. A line that isn't empty means that the file $CTXBOX_STANDBY has more
# variables.
echo >&3
read -r -u 3 ctxbox_line || exit
if [[ $ctxbox_line ]]; then
    while LC_ALL=C IFS= read -r -d '' ctxbox_line; do export "$ctxbox_line"; done <"$CTXBOX_STANDBY"
fi
exec 3<&-
unset BASH_ENV CTXBOX_STANDBY ctxbox_line
SECONDS=0
