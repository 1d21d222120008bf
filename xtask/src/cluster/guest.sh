# Every guest runs the same list of cases with these functions.
ranks=()

start_on() { # HOST LINE
    if [ "$1" = "$HOST_INDEX" ]; then
        timeout --kill-after=5 "$limit" sh -c "exec env $2" &
        ranks+=($!)
    fi
}

finish_case() { # NUMBER
    local status=0 rank host
    for rank in "${ranks[@]}"; do wait "$rank" || status=$?; done
    ranks=()
    echo "$mark$status"
    : >".finished-$1-$HOST_INDEX"
    for ((host = 0; host < HOST_COUNT; host++)); do
        # Under emulation `sleep` is costly, and reading a silent pipe is not.
        until [ -e ".finished-$1-$host" ]; do read -r -t 0.3 -u "$silence"; done
    done
}

exec {silence}<> <(:)
