# A Mac's bash 3.2 runs no exit handler inside another, not even in a subshell. So there the handler replaces the shell
# with a new one, and sends that the commands which bring back its state. Descriptors and the directory stay as they are.
__ctxbox_bash=$BASH

__ctxbox_print_state() {
  builtin shopt -p
  builtin set +o
  builtin set +a -f
  builtin shopt -u nocasematch
  builtin printf '__ctxbox_options=$(builtin set +o); builtin set +a\n'
  builtin declare -f
  builtin declare -Fx
  builtin declare -p IFS >/dev/null 2>&1 && builtin printf 'IFS=%q\n' "$IFS"
  local IFS=$' \t\n' __ctxbox_name __ctxbox_flags __ctxbox_index
  for ((__ctxbox_index = ${#DIRSTACK[@]} - 1; __ctxbox_index > 0; __ctxbox_index--)); do
    builtin printf 'builtin pushd -n %q >/dev/null\n' "${DIRSTACK[__ctxbox_index]}"
  done
  for __ctxbox_name in $(builtin compgen -v); do
    case $__ctxbox_name in
      BASH_ENV) ;;
      _ | BASH | BASH_* | DIRSTACK | EUID | FUNCNAME | GROUPS | HISTCMD | IFS | LINENO | PIPESTATUS | PPID | RANDOM | \
        SHELLOPTS | UID | __ctxbox_name | __ctxbox_flags | __ctxbox_index | __ctxbox_options) continue ;;
    esac
    # The values that `declare -p` prints there lose their newlines, so only its flags are used.
    __ctxbox_flags=$(builtin declare -p "$__ctxbox_name")
    __ctxbox_flags=${__ctxbox_flags:8:8}
    __ctxbox_flags=${__ctxbox_flags%% *}
    if [[ $__ctxbox_flags == *a* ]]; then
      builtin eval "__ctxbox_index=\${!$__ctxbox_name[*]}"
      for __ctxbox_index in $__ctxbox_index; do
        __ctxbox_index="$__ctxbox_name[$__ctxbox_index]"
        builtin printf "%s=''%q\n" "$__ctxbox_index" "${!__ctxbox_index}"
      done
    else
      builtin printf "%s=''%q\n" "$__ctxbox_name" "${!__ctxbox_name}"
    fi
    builtin printf 'builtin declare %s %s\n' "$__ctxbox_flags" "$__ctxbox_name"
  done
  builtin printf 'builtin eval "$__ctxbox_options"; builtin set --'
  (($#)) && builtin printf " ''%q" "$@"
  builtin printf '\n'
  builtin alias -p
  builtin printf 'builtin eval "$__ctxbox_serve"; builtin exit\n'
}

__ctxbox_go_on='{ builtin eval "$__ctxbox_note_end"; } 2>/dev/null
  exec -c -a "$0" "$__ctxbox_bash" -s < <(__ctxbox_print_state "$@" 2>/dev/null)'
