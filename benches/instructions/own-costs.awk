# Reads a profile of callgrind, and judges what one of `turns` puts costs in the object that matches `own`.
# A lock is an atomic instruction. Any call to the C library but a copy is an allocation or a system call.
/^events:/ { for (i = 2; i <= NF; i++) column[$i] = i }
/^ob=/ { is_own = index($0, own) > 0 }
/^cob=/ { calls_libc = /\/libc\.so/ }
/^cfn=/ { callee = $0 }
/^calls=/ {
    if (is_own && calls_libc && callee !~ /mem(cpy|move)/) {
        if (callee ~ /alloc|memalign|free/) allocations += substr($1, 7)
        else system_calls += substr($1, 7)
    }
    calls_libc = 0
    getline # the cost of the callee
    next
}
/^[0-9]/ && is_own {
    instructions += $column["Ir"]
    locks += $column["Ge"]
    system_calls += $column["sysCount"]
}
END {
    # One put in a hundred may have to wake the progress thread, or to wait for it.
    rare = turns / 100
    is_ok = instructions > 0 && instructions <= 250 * turns && locks <= turns + rare && allocations == 0 && system_calls <= rare
    printf "%-17s %4d instructions of 250, %.2f locks, %d allocations, %.2f system calls: %s\n",
        name, instructions / turns + 0.5, locks / turns, allocations, system_calls / turns, is_ok ? "ok" : "FAILED"
    exit !is_ok
}
