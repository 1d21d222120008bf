# Keeps new namespaces alive. Told to end, which happens too if its parent is killed, it first ends
# all else inside: launchers' daemons leave their parent and its group, but not the namespace.
end() {
    for process in /proc/[0-9]*; do
        if [ "$process" != "/proc/$$" ] && [ "$process/ns/net" -ef "/proc/$$/ns/net" ]; then
            kill -KILL "${process#/proc/}" 2>/dev/null
        fi
    done
    exit
}

hostname "$0" || exit
trap end TERM
sleep infinity &
echo ready
wait
