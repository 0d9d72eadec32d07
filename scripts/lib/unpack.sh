# shellcheck shell=bash
# This file gets Debian packages without privileges, by downloading and unpacking them into $PREFIX.

# shellcheck source=scripts/lib/relocate.sh
source "$ROOT/scripts/lib/relocate.sh"

APT_DIR=$DEPS/apt
# Packages enter this list last, so that the next run repeats the work of an interrupted one.
UNPACKED_LIST=$PREFIX/unpacked-packages
# Open MPI finds all its parts under one root, so they are unpacked together or not at all.
OPEN_MPI=(libopenmpi-dev libopenmpi3 openmpi-bin openmpi-common)

is_open_mpi() { [[ " ${OPEN_MPI[*]} " == *" $1 "* ]]; }

is_unpacked() { grep -qsxF -- "$1" "$UNPACKED_LIST"; }

# Runs apt-get with the system's sources and list of installed packages, but keeps the package lists
# and the downloads in $APT_DIR.
private_apt_get() {
  apt-get -qq -o Debug::NoLocking=1 -o "Dir::State::Lists=$APT_DIR/lists" \
    -o "Dir::Cache=$APT_DIR/cache" "$@"
}

# unpack_packages PACKAGE...
# Unpacks the packages, and those of their dependencies that the system lacks.
unpack_packages() {
  local archive package wanted=("$@") unpacked=()
  [[ $PREFIX =~ ^[[:alnum:]_./@+-]+$ ]] ||
    die "packages cannot run from '$PREFIX'. Move the checkout to a path without spaces or" \
      "special characters, or have an administrator install: $*"
  say "Unpacking into $PREFIX, which needs no privileges: $*"
  for package; do
    if is_open_mpi "$package"; then wanted+=("${OPEN_MPI[@]}"); fi
  done
  mkdir -p "$APT_DIR/lists/partial" "$APT_DIR/cache/archives/partial"
  private_apt_get update || say "Some package lists could not be updated; going on"
  private_apt_get install --download-only --reinstall --no-install-recommends "${wanted[@]}" ||
    die "apt-get could not download $*. Check the network and apt's sources, then run this again."
  for archive in "$APT_DIR"/cache/archives/*.deb; do
    package=$(dpkg-deb --field "$archive" Package)
    if is_unpacked "$package"; then continue; fi
    # apt also fetches upgrades, but a second libc would not match the system's loader.
    if is_installed "$package" && ! is_open_mpi "$package"; then continue; fi
    dpkg-deb --extract "$archive" "$PREFIX"
    unpacked+=("$package")
  done
  relocate
  printf '%s\n' "${unpacked[@]}" >>"$UNPACKED_LIST"
}
