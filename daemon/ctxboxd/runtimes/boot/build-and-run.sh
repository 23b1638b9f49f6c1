# Arguments: the program to run, the compiler's standard input, then the compiler's command line,
# in which {} stands for its output. The program is built only if it isn't there yet.
program=$1 source=$2
shift 2
if [ ! -x "$program" ]; then
    run=${TMPDIR%/*}
    unfinished=$program.${run##*/}
    for argument; do
        shift
        [ "$argument" = "{}" ] && argument=$TMPDIR/ctxbox_build
        set -- "$@" "$argument"
    done
    "$@" <"$source" || exit
    # Another run must never find half a program.
    mkdir -p "${program%/*}" && mv "$TMPDIR/ctxbox_build" "$unfinished" && mv "$unfinished" "$program" || exit
    (cd "${program%/*}" && ls -t | tail -n +51 | xargs rm -f)
fi
exec "$program"
