# Reads a profile of callgrind that has a part for each of `turns` puts, and judges what they cost in the
# object that matches `own`. A lock is an atomic instruction.
#
# The imitated NIC is so slow that the progress thread often comes to wait for the engine during a put,
# which must then wake it. So the limits are for a put that meets no other thread. None may allocate.
function end_put() {
    if (instructions > 0) {
        puts++
        within += instructions <= 250 && locks <= 1 && system_calls == 0
        if (puts == 1 || instructions < least)
            least = instructions
        if (instructions == least)
            cheapest = sprintf("%d instructions of 250, %d lock, %d system calls", instructions, locks, system_calls)
    }
    instructions = locks = system_calls = 0
}
/^part:/ { end_put() }
/^events:/ { for (i = 2; i <= NF; i++) column[$i] = i }
/^ob=/ { is_own = index($0, own) > 0 }
/^fn=/ { is_counted = /counted/ }
/^cob=/ { calls_libc = /\/libc\.so/ }
/^cfn=/ { allocates = /^cfn=[^']*(alloc|memalign)/ }
/^calls=/ {
    calls = substr($1, 7)
    getline # what the callee has cost
    if (is_own && is_counted && calls_libc) {
        system_calls += $column["sysCount"]
        allocations += allocates ? calls : 0
    }
    calls_libc = 0
    next
}
/^[0-9]/ && is_own && is_counted {
    instructions += $column["Ir"]
    locks += $column["Ge"]
    system_calls += $column["sysCount"]
}
END {
    end_put()
    is_ok = puts == turns && within > 0 && allocations == 0
    printf "%-17s %s; %d of %d puts within the limits, %d allocations: %s\n",
        name, cheapest, within, puts, allocations, is_ok ? "ok" : "FAILED"
    exit !is_ok
}
