#include "convert/formats/hdf5/walk.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/value_codec.h"
#include "ckpt/native/format/view_image.h"
#include "convert/formats/hdf5/bookkeeping.h"
#include "convert/formats/hdf5/elements.h"
#include "convert/formats/hdf5/filters.h"
#include "convert/formats/hdf5/storage.h"

namespace shardkeep {
namespace {

// Links through repeated groups are limited, since groups that are linked twice at each level
// double the number of names at each.
constexpr int64_t kMaxRepeatedLinks = int64_t{1} << 17;
// Each link carries its whole path, so the work grows with the square of the depth.
constexpr size_t kMaxGroupDepth = 1000;

struct Link {
  std::string path;
  H5L_type_t type = H5L_TYPE_HARD;
  std::vector<hobj_ref_t> groups;  // The addresses of the groups on the way to the link.
};

std::vector<Link> LinksIn(hid_t group) {
  std::vector<Link> links;
  const auto add = [](hid_t, const char* name, const H5L_info_t* info, void* all) -> herr_t {
    static_cast<std::vector<Link>*>(all)->push_back({name, info->type});
    return 0;
  };
  CheckHdf5(H5Literate(group, H5_INDEX_NAME, H5_ITER_INC, nullptr, add, &links));
  return links;
}

std::vector<std::string> AttributesOf(hid_t object) {
  std::vector<std::string> names;
  const auto add = [](hid_t, const char* name, const H5A_info_t*, void* all) -> herr_t {
    static_cast<std::vector<std::string>*>(all)->emplace_back(name);
    return 0;
  };
  CheckHdf5(H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_INC, nullptr, add, &names));
  return names;
}

bool HasAttribute(hid_t object, const char* name) {
  const htri_t exists = H5Aexists(object, name);
  CheckHdf5(exists);
  return exists > 0;
}

std::optional<Value> ReadAttribute(hid_t object, const char* name) {
  if (!HasAttribute(object, name)) return std::nullopt;
  const Hdf5Id attribute(H5Aopen(object, name, H5P_DEFAULT));
  return ReadValue(Hdf5Id(H5Aget_type(attribute)), Hdf5Id(H5Aget_space(attribute)), name,
                   [&](hid_t type, void* out) { return H5Aread(attribute, type, out); });
}

std::string ReadText(hid_t object, const char* name) {
  const std::optional<Value> value = ReadAttribute(object, name);
  return value && value->kind() == Value::Kind::kString ? value->AsString() : "";
}

// Returns the elements of `attribute` as the bytes that they have in memory as `type`.
std::string ReadRaw(hid_t attribute, hid_t type) {
  const Dims shape = ShapeOf(Hdf5Id(H5Aget_space(attribute)), kBookkeepingAttribute);
  std::string bytes(ElementCount(shape) * H5Tget_size(type), '\0');
  CheckHdf5(H5Aread(attribute, type, bytes.data()));
  return bytes;
}

// Keras stores bfloat16 as opaque pairs of bytes, and says so in an attribute.
bool IsKerasBfloat16(hid_t dataset, hid_t type) {
  return H5Tget_class(type) == H5T_OPAQUE && H5Tget_size(type) == 2 &&
         ReadText(dataset, "dtype") == "bfloat16";
}

class Walker {
 public:
  explicit Walker(ConfinedFile& file) : file_(file), root_(OpenHdf5Input(file.input())) {}

  Hdf5Survey Run() && {
    H5F_info2_t info{};
    CheckHdf5(H5Fget_info2(root_, &info));
    try {
      Walk();
    } catch (const Error&) {
      // From superblock version 2 on, headers have checksums, so an unknown version in one is real
      // and not damage.
      if (info.super.version < 2 || !file_.last_error().starts_with("bad version number")) throw;
      Fail(ErrorKind::kUnsupported,
           "{}: this file needs a newer libhdf5 than {}.{}. Save it again without libver='latest'.",
           file_.path(), H5_VERS_MAJOR, H5_VERS_MINOR);
    }
    return std::move(survey_);
  }

 private:
  void Walk() {
    if (HasAttribute(root_, kViewAttribute)) {
      Fail(ErrorKind::kUnsupported,
           "{}: this is a view, which holds no values itself. Give the checkpoint that it shows, "
           "{}.",
           file_.path(), Quoted(ReadText(root_, kViewAttribute)));
    }
    if (HasAttribute(root_, kBookkeepingAttribute)) ReadBookkeeping();
    // Soft links come last, so that they become the aliases.
    for (hard_.emplace_back(); !hard_.empty() || !soft_.empty(); file_.NoteProgress()) {
      std::deque<Link>& queue = hard_.empty() ? soft_ : hard_;
      Link link = std::move(queue.front());
      queue.pop_front();
      Follow(std::move(link));
    }
  }

  bool is_ours() const { return !survey_.bookkeeping.empty(); }

  void Omit(const std::string& path, std::string reason) {
    survey_.omissions.push_back({path, std::move(reason)});
  }

  void ReadBookkeeping() {
    survey_.bookkeeping =
        ReadRaw(Hdf5Id(H5Aopen(root_, kBookkeepingAttribute, H5P_DEFAULT)), H5T_NATIVE_UINT8);
    if (!HasAttribute(root_, kObjectsAttribute)) return;
    const std::string reference =
        ReadRaw(Hdf5Id(H5Aopen(root_, kObjectsAttribute, H5P_DEFAULT)), H5T_STD_REF_OBJ);
    if (reference.size() != sizeof(hobj_ref_t)) return;
    // A tool that copies a file by its links leaves the reference dangling.
    const hid_t objects = H5Rdereference2(root_, H5P_DEFAULT, H5R_OBJECT, reference.data());
    if (objects >= 0) survey_.object_bytes = ContiguousBytes(Hdf5Id(objects)).value_or(Range());
  }

  // Opens the target of `link` from the link's own group, because libhdf5 is slow on a long path
  // and follows only 16 soft links.
  hid_t Open(const Link& link) const {
    if (link.groups.empty()) return H5Oopen(root_, "/", H5P_DEFAULT);
    const Hdf5Id group(H5Rdereference2(root_, H5P_DEFAULT, H5R_OBJECT, &link.groups.back()));
    return H5Oopen(group, link.path.substr(link.path.rfind('/') + 1).c_str(), H5P_DEFAULT);
  }

  void Follow(Link link) {
    if (link.type != H5L_TYPE_HARD && link.type != H5L_TYPE_SOFT) {
      Omit(link.path, "it is a link to another file");
      return;
    }
    file_.last_error().clear();
    const hid_t opened = Open(link);
    if (opened < 0 && link.type == H5L_TYPE_SOFT) {
      Omit(link.path, "it is a link to nothing in this file");
      return;
    }
    const Hdf5Id object(opened);
    hobj_ref_t address = 0;
    CheckHdf5(H5Rcreate(&address, object, ".", H5R_OBJECT, -1));
    if (std::ranges::count(link.groups, address) > 0) return;  // A cycle leads to nothing new.
    const bool is_new = seen_.insert(address).second;
    if (is_new) AddAttributes(link.path, object);
    if (H5Iget_type(object) == H5I_DATASET) AddDataset(link.path, object, address);
    if (H5Iget_type(object) != H5I_GROUP) return;
    if (link.groups.size() > kMaxGroupDepth) {
      Fail(ErrorKind::kUnsupported,
           "{}: its groups are nested more than {} levels deep. Save it again with fewer levels.",
           file_.path(), kMaxGroupDepth);
    }
    link.groups.push_back(address);
    AddLinks(link, object, is_new);
  }

  void AddLinks(const Link& parent, hid_t group, bool is_new) {
    for (Link& link : LinksIn(group)) {
      // Such a name would be read as a path, and lead to something else.
      if (link.path.empty() || link.path == "." || link.path.find('/') != std::string::npos)
        Fail(ErrorKind::kCorrupt, "a link is named {}", Quoted(link.path));
      if (!is_new && ++repeated_links_ > kMaxRepeatedLinks) {
        Fail(ErrorKind::kUnsupported,
             "{}: its groups are linked to each other in too many ways to list them all.",
             file_.path());
      }
      if (!parent.path.empty()) link.path = parent.path + '/' + link.path;
      link.groups = parent.groups;
      (link.type == H5L_TYPE_HARD ? hard_ : soft_).push_back(std::move(link));
    }
  }

  void AddObject(const std::string& path, const std::string& attribute, const Value& value) {
    const bool is_bytes = value.kind() == Value::Kind::kBytes;
    survey_.objects.push_back(
        {path, attribute, is_bytes, is_bytes ? value.AsBytes() : EncodeValue(value)});
  }

  void AddAttributes(const std::string& path, hid_t object) {
    for (const std::string& name : AttributesOf(object)) {
      if (is_ours() && IsBookkeepingAttribute(name, H5Iget_type(object) == H5I_DATASET)) continue;
      if (const std::optional<Value> value = ReadAttribute(object, name.c_str())) {
        AddObject(path, name, *value);
      } else {
        Omit(fmt::format("{}@{}", path, name), "it is an attribute that no object can hold");
      }
      file_.NoteProgress();
    }
  }

  void AddDataset(const std::string& path, hid_t dataset, hobj_ref_t address) {
    if (const auto known = arrays_.find(address); known != arrays_.end()) {
      survey_.datasets.push_back({path, known->second});
      return;
    }
    // This check comes first, since even asking a virtual dataset for its shape can open its
    // sources.
    const Hdf5Id properties(H5Dget_create_plist(dataset));
    if (H5Pget_layout(properties) == H5D_VIRTUAL || H5Pget_external_count(properties) != 0) {
      Omit(path, "it is virtual, or its values are in another file");
      return;
    }
    const Hdf5Id type(H5Dget_type(dataset));
    const Hdf5Id space(H5Dget_space(dataset));
    const std::optional<Hdf5Element> element =
        IsKerasBfloat16(dataset, type) ? Hdf5Element{DType::kBF16} : ElementOf(type);
    if (!element || H5Sget_simple_extent_type(space) == H5S_NULL) {
      AddOther(path, dataset, properties, type, space);
      return;
    }
    Hdf5Array array{path, "", element->dtype, element->big_endian, ShapeOf(space, path)};
    FindStorage(file_, dataset, properties, array);
    if (is_ours()) ReadOwnAttributes(dataset, array);
    arrays_[address] = survey_.arrays.size();
    survey_.datasets.push_back({path, survey_.arrays.size()});
    survey_.arrays.push_back(std::move(array));
  }

  // Adds a dataset that cannot be a tensor as an object if it can be one, and otherwise omits it.
  void AddOther(const std::string& path, hid_t dataset, hid_t properties, hid_t type, hid_t space) {
    const H5S_class_t extent = H5Sget_simple_extent_type(space);
    const H5T_class_t kind = H5Tget_class(type);
    if (extent != H5S_NULL && kind != H5T_STRING && (kind != H5T_OPAQUE || extent != H5S_SCALAR)) {
      Omit(path, fmt::format("no dtype fits its type, which is {}", DescribeType(type)));
      return;
    }
    for (const Hdf5Filter& filter : FiltersOf(properties)) {
      if (H5Zfilter_avail(filter.id) > 0) continue;
      Omit(path, fmt::format("it is text that needs the {}", DescribeFilter(filter)));
      return;
    }
    const auto read = [&](hid_t as, void* out) {
      return H5Dread(dataset, as, H5S_ALL, H5S_ALL, H5P_DEFAULT, out);
    };
    if (const std::optional<Value> value = ReadValue(type, space, path, read)) {
      AddObject(path, "", *value);
    } else {
      Omit(path, "it is too large for an object");
    }
  }

  static void ReadOwnAttributes(hid_t dataset, Hdf5Array& array) {
    array.own_name = ReadText(dataset, "name");
    if (array.dtype != DType::kU8) return;  // Only a dataset of bytes can hold another dtype.
    array.own_dtype = ReadText(dataset, "dtype");
    const Value shape = ReadAttribute(dataset, "global_shape").value_or(Value::List({}));
    for (const Value& extent : shape.items()) array.own_shape.push_back(extent.AsInt());
  }

  ConfinedFile& file_;
  Hdf5Id root_;
  Hdf5Survey survey_;
  std::deque<Link> hard_;
  std::deque<Link> soft_;
  std::set<hobj_ref_t> seen_;
  std::map<hobj_ref_t, uint64_t> arrays_;
  int64_t repeated_links_ = 0;
};

}  // namespace

Hdf5Survey WalkHdf5(ConfinedFile& file) { return Walker(file).Run(); }

}  // namespace shardkeep
