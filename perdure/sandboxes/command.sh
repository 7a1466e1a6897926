# Runs a command at most once, and waits for its result. Each attempt at a step sends this again.
# It needs bash and coreutils or BusyBox, and holds no more than $keep bytes from each end of the
# output. Inputs: dir, fence, command, seconds, wait, keep, and the function `prepare`.

supervise() {
    (set -C && : >claim) 2>/dev/null || return
    echo "$BASHPID" >supervisor
    mkfifo out first count last never
    # The readers must not hold `alive`: a background job of the command can keep them going.
    { head -c "$keep" >head; cat >/dev/null; } <first 9>&- &
    local readers=($!)
    wc -c <count >size 9>&- &
    readers+=($!)
    tail -c "$keep" <last >tail 9>&- &
    readers+=($!)
    tee first count <out >last 9>&- &
    local relay=$!
    exec 5>out 4<out

    set -m
    start >&5 2>&1 4<&- 5>&- 9>&- &
    local group=$!
    set +m
    exec 5>&-
    { read -rt "$seconds" <>never; : >late; kill -9 -- "-$group"; } 4<&- 9>&- &
    local timer=$!
    wait "$group"
    local status=$?
    kill -9 "$timer"

    drain "$relay"
    wait "${readers[@]}"
    echo "$status" >status
}

start() {
    # The fence is raised before its owner reads these files, so one of the two sees the other.
    echo "$BASHPID" >group
    [[ $fence && -e $fence ]] && exit 125
    cd "$home" 2>/dev/null || cd /
    prepare
    umask "$mask"
    # One argument can hold only so much.
    ((${#command} < 30000)) && exec bash -c "$command"
    printf '%s\n' "$command" >"$dir/script" && exec bash "$dir/script"
}

# The relay ends with the command, unless a background job still has the output open. Then it is
# stopped once it has nothing left to pass on, and what the job writes later is read and dropped.
drain() {
    local tries state idle=0
    for ((tries = 0; tries < 500 && idle < 5; tries++)); do
        read -r _ _ state _ <"/proc/$1/stat" && [[ $state != Z ]] || return
        if [[ $state == S ]] && ! read -rt 0 -u 4; then ((++idle)); else idle=0; fi
        read -rt 0.002 <>never
    done
    kill -9 "$1"
    cat <&4 >/dev/null 9>&- &
}

attach() {
    local home=$PWD mask=$(umask)
    umask 0
    mkdir -p "$dir" && cd "$dir" || return
    mkfifo alive 2>/dev/null
    # Whoever may yet win the claim holds this pipe, so its end means that nothing is running.
    command exec 9<>alive 8<alive || return
    set -m
    supervise </dev/null &>/dev/null 8<&- &
    set +m
    disown
    exec 9>&-
    read -rt "$wait" -u 8
    if (($? > 128)); then
        # The command may have stopped the very timer that is to end it.
        kill -CONT -- "-$(<supervisor)" 2>/dev/null
        echo "perdure running"
        return
    fi
    # A command that has removed this folder must not be run again for want of its claim.
    [[ -e claim || ! . -ef $dir ]] || : >full || return
    local status=killed size=0
    [[ -s status ]] && read -r status <status
    [[ -s size ]] && read -r size <size
    [[ -e late && $status == 137 ]] && status=late
    echo "perdure $status $size"
    cat head 2>/dev/null
    ((size > keep)) && cat tail
    return 0
}
