#!/usr/bin/env bash
# Shows that the checker notices a broken relay. Takes one safeguard at a time out of a temporary copy of
# the source, runs a short fault-injection test there, and expects a named violation.
set -euo pipefail
cd "$(dirname "$0")/../../.."

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
# The copy starts from the dependencies that are built already. It shares no target folder with the
# original, where cargo could take a mutated binary for a fresh one.
built=${CARGO_TARGET_DIR:-target}/debug
export CARGO_TARGET_DIR=$copy/target
mkdir -p "$CARGO_TARGET_DIR/debug"
[[ ! -d $built ]] || cp -a "$built/build" "$CARGO_TARGET_DIR/debug"
tar -c --exclude=./target --exclude=./.git . | tar -x -m -C "$copy"
cd "$copy"

fail() {
    echo "FAILED: $1" >&2
    exit 1
}

mutate() {
    local name=$1 file=$2 old=$3 new=$4 test=$5 violation=$6 source output
    echo "== Without $name"
    source=$(<"$file")
    [[ $source == *"$old"* && $source != *"$old"*"$old"* ]] ||
        fail "$file must contain this exactly once; bring $0 up to date: $old"
    printf '%s\n' "${source%%"$old"*}$new${source#*"$old"}" >"$file"

    if output=$(cargo test --workspace --test relay -- --exact "chaos::$test" 2>&1) ||
        ! grep -qE "VIOLATION: ($violation)" <<<"$output"; then
        echo "$output"
        fail "$test did not report \"$violation\""
    fi
    grep VIOLATION <<<"$output"
    printf '%s\n' "$source" >"$file"
}

mutate "the settle's condition" src/store/delivery/settle.rs \
    'if table.has_lease_of(row, claimed)' 'if table.has_lease_of(row, claimed) || true' \
    pushes_survive_a_round_of_faults 'a row was changed after it had ended|a stale result overwrote a newer state'

mutate "the claim's lock" src/store/delivery/claim.rs \
    '{rows} FOR UPDATE SKIP LOCKED' '{rows}' \
    pushes_survive_a_round_of_faults "a row was claimed during another claim's lease"

mutate "the check of the ordering key" src/store/delivery/runs.rs \
    'partition(|row| row.ordering_key.is_some())' 'partition(|_| false)' \
    order_per_key_survives_a_round_of_faults 'a request came after that of a higher id'

mutate "the doubt about whose fault a status is" src/policy/mod.rs \
    'Fault::SuspectKey => {}' 'Fault::SuspectKey => self.destination_failed(Some(SILENCE * 5), now),' \
    pushes_survive_a_round_of_faults 'poison rows held up a good one'

echo "The checker caught every mutation."
