# Runs one call after another in the same shell. $2 is the folder of their files.
#
# Nothing can stop bash from exiting after `exit`, `set -e` or an unset variable. So the exit handler
# goes on in a subshell, which has the same variables, functions and directory.
exec 200<&3 201>&1 202>&2 3<&-
__ctxbox_inputs=$2
set --
__ctxbox_report='
  __ctxbox_status=$?
  builtin set +euvx
  builtin trap : INT
  { builtin printf "%s " "$__ctxbox_status"; builtin pwd -P; builtin printf "\0"; } >&200'
__ctxbox_serve='
  while :; do
    builtin trap : INT
    builtin trap "$__ctxbox_go_on" EXIT
    IFS= builtin read -r -u 200 __ctxbox_call || { (($? > 128)) && continue; builtin trap - EXIT; break; }
    __ctxbox_call=$__ctxbox_inputs/$__ctxbox_call
    exec >&201 2>&202 </dev/null
    [[ -e $__ctxbox_call.stdin ]] && exec <"$__ctxbox_call.stdin"
    builtin trap "builtin exit 130" INT
    [[ ! -e $__ctxbox_call.cwd ]] || builtin cd -- "$(<"$__ctxbox_call.cwd")" || builtin exit
    builtin source "$__ctxbox_call.sh"
    { builtin eval "$__ctxbox_report"; } 2>/dev/null
  done'
__ctxbox_go_on='{ builtin eval "$__ctxbox_report"; } 2>/dev/null; (builtin eval "$__ctxbox_serve")'
builtin eval "$__ctxbox_serve"
