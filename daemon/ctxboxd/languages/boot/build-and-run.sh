# Arguments: where the built file or folder is kept, the command that builds it at $output if it isn't
# there yet, and the command that runs it from $output.
kept=$1 output=$TMPDIR/ctxbox_build
if [ ! -e "$kept" ]; then
    scratch=${TMPDIR%/*}
    unfinished=$kept.${scratch##*/}
    eval "$2" || exit
    # Another run must never find half a program.
    mkdir -p "${kept%/*}" && mv "$output" "$unfinished" && mv "$unfinished" "$kept" || exit
    # Keep only the 50 newest programs.
    (cd "${kept%/*}" && ls -t | tail -n +51 | xargs rm -rf)
fi
# A folder's files are opened only as they are needed, and by then the cache may have dropped them.
if [ -d "$kept" ]; then cp -R "$kept" "$output" || exit; else output=$kept; fi
eval "exec $3"
