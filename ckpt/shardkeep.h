// All that a training program needs.
#pragma once

#include "ckpt/base/error.h"
#include "ckpt/context.h"
#include "ckpt/diff.h"
#include "ckpt/dist/launcher.h"
#include "ckpt/dist/mesh.h"
#include "ckpt/dist/world.h"
#include "ckpt/load.h"
#include "ckpt/model/sharding.h"
#include "ckpt/model/state_dict.h"
#include "ckpt/open.h"
#include "ckpt/prune.h"
#include "ckpt/run_directory.h"
#include "ckpt/run_manager.h"
#include "ckpt/save.h"
#include "ckpt/saver.h"
#include "ckpt/verify.h"
