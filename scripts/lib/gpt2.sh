# shellcheck shell=bash
# This file finds or downloads the GPT-2 that the quick start uses.

GPT2_REPOSITORY=openai-community/gpt2
GPT2_REVISION=607a30d783dfa663caf39e06633721c8d4cfcd7e
# This list has the SHA-256 of each file of the revision. A copy is used only if it matches.
GPT2_SUMS=$ROOT/scripts/lib/gpt2.sha256

# has_sha256 FILE SUM
# Succeeds if FILE exists and its SHA-256 is SUM.
has_sha256() { [[ -f $1 && $(sha256sum <"$1") == "$2 "* ]]; }

# Prints the directory of a whole copy in the Hugging Face hub cache; fails if there is none.
find_cached_gpt2() {
  local home=${HF_HOME:-${XDG_CACHE_HOME:-${HOME-}/.cache}/huggingface} snapshot
  snapshot=${HF_HUB_CACHE:-$home/hub}/models--${GPT2_REPOSITORY/\//--}/snapshots/$GPT2_REVISION
  (cd -- "$snapshot" && sha256sum --check --status "$GPT2_SUMS" && pwd) 2>/dev/null
}

# download_gpt2 DIRECTORY
# Downloads the files that DIRECTORY lacks. It fails at the first file that it cannot get.
download_gpt2() {
  local endpoint=${HF_ENDPOINT:-https://huggingface.co} progress=--silent sum name file
  [[ ! -t 2 ]] || progress=--progress-bar
  mkdir -p "$1" || return
  while read -r sum name; do
    file=$1/$name
    if has_sha256 "$file" "$sum"; then continue; fi
    say "Downloading $GPT2_REPOSITORY/$name"
    if ! curl --fail --location --show-error "$progress" --retry 2 --connect-timeout 10 \
      --speed-limit 1024 --speed-time 60 --output "$file.part" \
      "${endpoint%/}/$GPT2_REPOSITORY/resolve/$GPT2_REVISION/$name"; then
      rm -f "$file.part"
      return 1
    fi
    if ! has_sha256 "$file.part" "$sum"; then
      say "$name arrived cut off or altered: its SHA-256 is not $sum"
      rm -f "$file.part"
      return 1
    fi
    mv "$file.part" "$file" || return
  done <"$GPT2_SUMS"
}
