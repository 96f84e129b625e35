#!/bin/sh
# Makes each named target in turn, goes on after a failure, and sums up.
set -u

passed=0 failed=0 summary=
for step; do
    echo "=== make $step"
    start=$(date +%s)
    if "$MAKE" "$step"; then
        passed=$((passed + 1)) result=ok
    else
        failed=$((failed + 1)) result=FAILED
    fi
    summary=$(printf '%s\n%-20s %-6s %4d s' "$summary" "$step" $result $(($(date +%s) - start)))
done
printf '%s\nsteps: %d passed, %d failed\n' "$summary" $passed $failed
[ $failed = 0 ]
