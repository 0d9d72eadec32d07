# shellcheck shell=bash
# This file repairs the links and paths in unpacked packages, so that they work from $PREFIX. Every
# step is safe to repeat.

# link_alternative LINK TARGET
# Makes LINK point to TARGET under $PREFIX, as update-alternatives would, if TARGET was unpacked.
link_alternative() {
  if [[ -e $PREFIX$2 || -L $PREFIX$2 ]]; then ln -sfn "$PREFIX$2" "$PREFIX$1"; fi
}

link_alternatives() {
  local lib=$1 tool
  link_alternative /usr/bin/cc /usr/bin/gcc
  link_alternative /usr/bin/c++ /usr/bin/g++
  for tool in mpirun mpiexec mpicc mpicxx mpic++; do
    link_alternative "/usr/bin/$tool" "/usr/bin/$tool.openmpi"
  done
  link_alternative "$lib/libmpi.so" "$lib/openmpi/lib/libmpi.so"
  link_alternative "$lib/pkgconfig/hdf5.pc" "$lib/pkgconfig/hdf5-serial.pc"
}

# Points each absolute or broken link at the unpacked copy of its target, or else at the system's.
repair_links() {
  local link target
  find "$PREFIX" -type l \( -lname '/*' -o -xtype l \) -printf '%p\0%l\0' |
    while IFS= read -r -d '' link && IFS= read -r -d '' target; do
      [[ $target == /* ]] || target=$(realpath -ms "${link%/*}/$target")
      target=${target#"$PREFIX"}
      if [[ -e $PREFIX$target || -L $PREFIX$target ]]; then
        ln -sfn "$PREFIX$target" "$link"
      elif [[ -e $target ]]; then
        ln -sfn "$target" "$link"
      fi
    done
}

# repair_paths FILE...
# Rewrites each path under /usr in these text files to its unpacked copy, if there is one.
repair_paths() {
  local file path
  for file; do
    [[ -f $file && ! -L $file ]] || continue
    { grep -oP '(^|[\s="]|-[IL])\K/usr(/[\w./+-]*)?' "$file" || true; } | sort -u |
      while IFS= read -r path; do
        [[ -e $PREFIX$path ]] || continue
        sed -i -E "s#(^|[[:space:]=\"]|-[IL])${path//+/\\+}(\$|[[:space:]\"])#\1$PREFIX$path\2#g" "$file"
      done
  done
}

bundle_certificates() {
  local certificates=$PREFIX/usr/share/ca-certificates/mozilla
  [[ -d $certificates ]] || return 0
  mkdir -p "$PREFIX/etc/ssl/certs"
  cat "$certificates"/*.crt >"$PREFIX/etc/ssl/certs/ca-certificates.crt"
}

relocate() {
  local lib
  lib=/usr/lib/$(multiarch)
  repair_links
  link_alternatives "$lib"
  # libc.so and libm.so are linker scripts; CMake asks h5cc where HDF5 is.
  repair_paths "$PREFIX$lib"/{libc.so,libm.so,pkgconfig/*.pc} "$PREFIX/usr/bin/h5cc"
  bundle_certificates
}
