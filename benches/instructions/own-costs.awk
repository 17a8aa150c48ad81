# Reads a profile of callgrind, and judges what one of `turns` puts costs in the object that matches `own`.
# A lock is an atomic instruction.
/^events:/ { for (i = 2; i <= NF; i++) column[$i] = i }
/^ob=/ { is_own = index($0, own) > 0 }
/^cob=/ { calls_libc = /\/libc\.so/ }
/^cfn=/ { callee = $0 }
/^calls=/ {
    calls = substr($1, 7)
    getline # what the callee has cost while counting was on
    if (is_own && calls_libc) system_calls += $column["sysCount"]
    if (is_own && calls_libc && callee ~ /alloc|memalign/ && $column["Ir"] > 0) allocations += calls
    calls_libc = 0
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
