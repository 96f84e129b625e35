# shellcheck shell=bash
# Bash completion for tensorctl. Commands and options come from --help, so they are never stale.

_tensorctl_words() {
    mapfile -t COMPREPLY < <(compgen -W "$1" -- "$current")
}

_tensorctl_files() {
    compopt -o filenames 2>/dev/null
    mapfile -t COMPREPLY < <(compgen -f -- "$current")
}

# The first column of a table, without its title. Names come from other users, so they are compared
# and quoted here, and never expanded by compgen.
_tensorctl_column() {
    local name
    while read -r name _; do
        if [[ $name == "$current"* ]]; then
            COMPREPLY+=("$(printf %q "$name")")
        fi
    done < <(tail -n +2 | sort -u -k 1,1)
}

_tensorctl_peers() {
    _tensorctl_column < <("$program" "${where[@]}" status 2>/dev/null |
        sed -n '/^Peers:/,/^[A-Z]/s/^  //p')
}

_tensorctl_value() {
    case $1 in
    FILE | MODEL | PATH) _tensorctl_files ;;
    FORMAT) _tensorctl_words 'npy safetensors shards raw' ;;
    USER) mapfile -t COMPREPLY < <(compgen -u -- "$current") ;;
    LEVEL) _tensorctl_words 'low normal' ;;
    HOSTS | PEER) _tensorctl_peers ;;
    TESTS) _tensorctl_words 'latency rate bandwidth' ;;
    TYPE) _tensorctl_words "$("$program" put x - --dtype '?' 2>&1 | sed 's/.*there are//; s/,//g')" ;;
    CODE) _tensorctl_words "$("$program" fail x --code '?' 2>&1 | sed 's/.*there are//; s/,//g')" ;;
    esac
}

_tensorctl_argument() {
    case $1:$2 in
    put:1 | decode:0 | keygen:0 | symbolize:0) _tensorctl_files ;;
    drop:0 | ls:0 | clear:0 | abort:0) _tensorctl_column < <("$program" "${where[@]}" ls 2>/dev/null) ;;
    get:0 | stat:0 | decline:0 | renew:0 | ping:0 | doctor:0 | bench:0)
        _tensorctl_words local
        _tensorctl_peers
        ;;
    esac
}

_tensorctl() {
    local program=${COMP_WORDS[0]} current=${COMP_WORDS[COMP_CWORD]}
    local command='' position=0 where=() help word value='' option i
    COMPREPLY=()
    help=$("$program" --help 2>/dev/null)

    for ((i = 1; i < COMP_CWORD; i++)); do
        word=${COMP_WORDS[i]}
        if [[ $word == = ]]; then
            continue
        elif [[ -n $value ]]; then
            [[ $option == --socket || $option == --namespace ]] && where+=("$option" "$word")
            value=''
        elif [[ $word == -?* ]]; then
            option=$word
            [[ $help =~ \ \ (-.,\ )?"$word"(,\ --[a-z-]+)?\ ([A-Z]+)\  ]] && value=${BASH_REMATCH[3]}
        elif [[ -z $command ]]; then
            command=$word
            help=$("$program" "$command" --help 2>/dev/null)
        else
            position=$((position + 1))
        fi
    done

    [[ $current == = ]] && current=''
    if [[ -n $value ]]; then
        _tensorctl_value "$value"
    elif [[ $current == -* ]]; then
        _tensorctl_words "$(sed -En 's/^  (-., )?(--[a-z-]+).*/\2/p' <<<"$help")"
    elif [[ -z $command ]]; then
        _tensorctl_words "$(sed -En 's/^  ([a-z]+) .*/\1/p' <<<"$help")"
    else
        _tensorctl_argument "$command" "$position"
    fi
}

complete -F _tensorctl tensorctl
