# Arguments: the program to make, the compiler's standard input, then the compiler's command line,
# in which {} stands for its output.
program=$1 source=$2
shift 2
for argument; do
    shift
    [ "$argument" = "{}" ] && argument=$program
    set -- "$@" "$argument"
done
"$@" <"$source" || exit
exec "$program"
