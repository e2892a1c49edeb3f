# Sourced by ./tokenbooth and ./check, which set $root. Costs nothing once .venv is current.
ensure_venv() {
    if [ -x "$root/.venv/bin/python" ] && cmp -s "$root/$1" "$root/.venv/$1" &&
        cmp -s "$root/appliance/gateway/_beat.c" "$root/.venv/_beat.c" &&
        read -r made_for < "$root/.venv/made-for" && [ "$made_for" = "$root" ]; then
        return
    fi
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$python" "$root/scripts/make_venv.py" "$1" || exit
            return
        fi
    done
    echo "tokenbooth: Python 3.11 or later is needed; install it, or name it in \$PYTHON" >&2
    exit 1
}
