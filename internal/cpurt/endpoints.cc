#include "endpoints.h"

#include <algorithm>
#include <mutex>

#include "cpurt.h"

namespace weft::cpu {
namespace {

// Blackwell's addresses have room for 11 bits of id; more lets a test hold many large teams.
constexpr size_t kMaxEndpoints = 1 << 16;

struct Registry {
  std::mutex lock;
  std::shared_ptr<const EndpointTable> table = std::make_shared<EndpointTable>();
};

// Never destroyed: grids may still be running when the process exits.
Registry& registry() {
  static Registry* const registry = new Registry;
  return *registry;
}

template <class Edit>
void editTable(Edit edit) {
  const std::lock_guard<std::mutex> held(registry().lock);
  auto table = std::make_shared<EndpointTable>(*registry().table);
  edit(table->endpoints);
  registry().table = std::move(table);
}

template <class Edit>
void editBindings(u32 endpoint, Edit edit) {
  editTable([&](auto& endpoints) {
    if (endpoint >= endpoints.size() || !endpoints[endpoint]) return;
    auto edited = std::make_shared<EndpointTable::Endpoint>(*endpoints[endpoint]);
    edit(edited->bindings);
    endpoints[endpoint] = std::move(edited);
  });
}

}  // namespace

std::shared_ptr<const EndpointTable> EndpointTable::snapshot() {
  const std::lock_guard<std::mutex> held(registry().lock);
  return registry().table;
}

EndpointTable::Place EndpointTable::find(u32 endpoint, u64 offset, u64 bytes) const {
  if (endpoint >= endpoints.size() || !endpoints[endpoint]) return {};
  auto after = endpoints[endpoint]->bindings.upper_bound(offset);
  if (after == endpoints[endpoint]->bindings.begin()) return {};
  const auto& [start, binding] = *--after;
  if (offset - start > binding.bytes || bytes > binding.bytes - (offset - start)) return {};
  return {binding.start.memory + (offset - start), binding.start.home + (offset - start)};
}

bool EndpointTable::excludes(u32 endpoint, u64 offset) const {
  auto after = endpoints[endpoint]->bindings.upper_bound(offset);
  if (after == endpoints[endpoint]->bindings.begin()) return false;
  --after;
  return offset - after->first < after->second.bytes;
}

}  // namespace weft::cpu

using namespace weft::cpu;

bool weft_cpu_reserve(uint32_t members, uint32_t groups, uint32_t* first) {
  const size_t count = size_t{members} + groups;
  bool reserved = false;
  editTable([&](auto& endpoints) {
    size_t start = 0;
    for (size_t id = 0; id < endpoints.size() && id < start + count; ++id) {
      if (endpoints[id]) start = id + 1;
    }
    if (start + count > kMaxEndpoints) return;
    endpoints.resize(std::max(endpoints.size(), start + count));
    std::fill_n(endpoints.begin() + start, members, std::make_shared<EndpointTable::Endpoint>());
    *first = start;
    for (uint32_t group = 0, size = members / groups; group < groups; ++group) {
      endpoints[start + members + group] =
          std::make_shared<EndpointTable::Endpoint>(EndpointTable::Endpoint{{}, *first + group * size, size});
    }
    reserved = true;
  });
  return reserved;
}

void weft_cpu_release(uint32_t first, uint32_t count) {
  editTable([&](auto& endpoints) { std::fill_n(endpoints.begin() + first, count, nullptr); });
}

void weft_cpu_bind(uint32_t endpoint, uint64_t offset, uint8_t* memory, uint64_t bytes, uint64_t home) {
  const EndpointTable::Place start{memory, reinterpret_cast<const uint8_t*>(home)};
  editBindings(endpoint, [&](auto& bindings) { bindings[offset] = {start, bytes}; });
}

void weft_cpu_unbind(uint32_t endpoint, uint64_t offset) {
  editBindings(endpoint, [&](auto& bindings) { bindings.erase(offset); });
}
