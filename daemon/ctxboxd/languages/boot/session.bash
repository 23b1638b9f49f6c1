# Runs a shell session: one call after another in the same shell. $2 is the folder of their files.
# The daemon sends each call's name on descriptor 247, and gets back its exit code and working directory.
# Nothing can stop bash from exiting after `exit`, `set -e` or an unset variable. So the exit handler
# goes on in a subshell, which has the same variables, functions and directory.
exec 247<&3 248>&1 249>&2 3<&-
__ctxbox_boot=${1%/*} __ctxbox_inputs=$2 __ctxbox_at_exit=
set --

# A script's own exit handler would replace ours, so it is kept aside and run when its call ends.
trap() {
  [[ ${1-} == -- ]] && shift
  if (($# < 2 || BASH_SUBSHELL != __ctxbox_depth)) || [[ $1 == -?* ]]; then
    builtin trap "$@"
    return
  fi
  local __ctxbox_signal
  for __ctxbox_signal in "${@:2}"; do
    case $__ctxbox_signal in
      0 | EXIT | exit) __ctxbox_at_exit=${1#-} ;;
      *) builtin trap -- "$1" "$__ctxbox_signal" || return ;;
    esac
  done
}

__ctxbox_note_end='__ctxbox_status=$?; builtin set +euvx; builtin trap - ERR DEBUG RETURN; builtin trap : INT'
__ctxbox_serve='
  __ctxbox_depth=$BASH_SUBSHELL
  while :; do
    builtin trap : INT
    builtin trap "$__ctxbox_go_on" EXIT
    if [[ $__ctxbox_at_exit ]]; then
      exec >&248 2>&249
      builtin eval "__ctxbox_at_exit=; (builtin exit $__ctxbox_status); $__ctxbox_at_exit"
    fi
    if [[ ${__ctxbox_status-} ]]; then
      { builtin printf "%s " "$__ctxbox_status"; builtin pwd -P; builtin printf "\0"; } >&247 2>/dev/null
      __ctxbox_status=
    fi
    IFS= builtin read -r -u 247 __ctxbox_call || { (($? > 128)) && continue; builtin trap - EXIT; break; }
    __ctxbox_call=$__ctxbox_inputs/$__ctxbox_call
    exec >&248 2>&249 </dev/null
    [[ -e $__ctxbox_call.stdin ]] && exec <"$__ctxbox_call.stdin"
    builtin trap "builtin exit 130" INT
    [[ ! -e $__ctxbox_call.cwd ]] || builtin cd -- "$(<"$__ctxbox_call.cwd")" || builtin exit
    # A sourced script that asks where it is would be told the folder of inputs.
    IFS= builtin read -r -d "" __ctxbox_code <"$__ctxbox_call.sh"
    if [[ $__ctxbox_code == *BASH_SOURCE* ]]; then builtin eval "$__ctxbox_code"; else builtin source "$__ctxbox_call.sh"; fi
    { builtin eval "$__ctxbox_note_end"; } 2>/dev/null
  done'
__ctxbox_go_on='{ builtin eval "$__ctxbox_note_end"; } 2>/dev/null; (builtin eval "$__ctxbox_serve")'
((BASH_VERSINFO[0] > 3)) || builtin source "$__ctxbox_boot/session_bash3.bash"
builtin eval "$__ctxbox_serve"
