#!/usr/bin/env bash
# Stands in for $REAL_CXX. host.cpp and ccl's runtime are preprocessed with each way's own flags, and ways that arrive
# at the same text and the same code-generation flags share one object in $SHARED_OBJECTS. ccache
# cannot do that, since the headers' paths differ.
set -euo pipefail

read -ra compiler <<<"$REAL_CXX"
[[ " $* " == *" -c "*@(host|/src|/src_cuda)".cpp "* ]] || exec "${compiler[@]}" "$@"

preprocess=(-E -P) flags=() previous=
for word; do
  [[ $previous != -o ]] || output=$word
  [[ $word == -c ]] || preprocess+=("$word")
  case $word in
    -f*color* | -O0 | -ffunction-sections) ;;
    -f* | -O* | -m* | -std=*) flags+=("$word") ;;
  esac
  previous=$word
done

"${compiler[@]}" "${preprocess[@]}"
object=$SHARED_OBJECTS/$({ printf '%s\n' "${flags[@]}" | sort && cat "$output"; } | sha256sum | cut -c -64)
exec 9>"$object.lock"
flock 9
if [[ -f $object ]]; then cp "$object" "$output"; else "${compiler[@]}" "$@" && cp "$output" "$object"; fi
