// drive_plugin SCENARIO: calls the plugin through TensorRT's interfaces, in the order that a builder and a runtime
// do. It is linked with the plugin's source and the emulated kernel, so enqueue gives real results.
#include <NvInferRuntime.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) noexcept;
extern "C" void setLoggerFinder(ILoggerFinder* finder) noexcept;

#define CHECK(...)                                                       \
    if (!(__VA_ARGS__)) {                                                \
        std::fprintf(stderr, "line %d: %s\n", __LINE__, #__VA_ARGS__);   \
        std::exit(1);                                                    \
    }

namespace {

struct Log final : ILogger, ILoggerFinder {
    void log(Severity, char const* message) noexcept override { last = message; }
    ILogger* findLogger() override { return this; }
    bool says(char const* text) const { return last.find(text) != std::string::npos; }
    std::string last;
} logged;

// Lengths are formulas in text, so that a scenario can read what the plugin asked for.
struct Formula final : IDimensionExpr, apiv::VDimensionExpr {
    explicit Formula(std::string text) : text(std::move(text)) { mImpl = this; }
    bool isConstant() const override { return false; }
    int64_t getConstantValue() const override { return -1; }
    bool isSizeTensor() const override { return false; }
    std::string text;
};

std::string textOf(IDimensionExpr const& length) { return static_cast<Formula const&>(length).text; }

struct Formulas final : IExprBuilder, apiv::VExprBuilder {
    Formulas() { mImpl = this; }
    IDimensionExpr const* named(std::string text) { return &made.emplace_back(std::move(text)); }
    IDimensionExpr const* constant(int64_t value) override { return named(std::to_string(value)); }
    IDimensionExpr const* operation(DimensionOperation op, IDimensionExpr const& a, IDimensionExpr const& b) override {
        return named(textOf(a) + (op == DimensionOperation::kPROD ? "*" : "?") + textOf(b));
    }
    IDimensionExpr const* declareSizeTensor(int32_t, IDimensionExpr const&, IDimensionExpr const&) override {
        return named("a size that depends on values");
    }
    std::deque<Formula> made;
};

using Plugin = std::unique_ptr<IPluginV3>;

IPluginCreatorV3One& creator() {
    int32_t count = 0;
    IPluginCreatorInterface* const* const creators = getCreators(count);
    CHECK(count == 1);
    return static_cast<IPluginCreatorV3One&>(*creators[0]);
}

Plugin fromFields(std::vector<PluginField> const& fields, TensorRTPhase phase = TensorRTPhase::kBUILD) {
    PluginFieldCollection const collection{static_cast<int32_t>(fields.size()), fields.data()};
    return Plugin(creator().createPlugin("layer", &collection, phase));
}

PluginField field(char const* name, int32_t const& value) { return {name, &value, PluginFieldType::kINT32, 1}; }

Plugin create(int32_t nodes, int32_t packed) {
    return fromFields({field("max_nodes", nodes), field("packed", packed)});
}

IPluginV3OneBuild& builds(Plugin const& plugin) {
    return *static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& runs(Plugin const& plugin) {
    return *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

std::string outputShape(Plugin const& plugin, int32_t maskRank = 3) {
    Formulas formulas;
    IDimensionExpr const *batch = formulas.named("B"), *nodes = formulas.named("M");
    DimsExprs const inputs[]{{maskRank, {batch, nodes, nodes}}, {1, {batch}}};
    DimsExprs output{};
    if (builds(plugin).getOutputShapes(inputs, 2, nullptr, 0, &output, 1, formulas)) return "refused";
    std::string shape;
    for (int32_t axis = 0; axis < output.nbDims; ++axis) shape += (axis ? "," : "") + textOf(*output.d[axis]);
    return shape;
}

PluginTensorDesc tensor(DataType type, Dims dims) { return {dims, type, TensorFormat::kLINEAR, 1.0f}; }

void identity() {
    Plugin const plugin = create(33, 0);
    auto const& core = *static_cast<IPluginV3OneCore*>(plugin->getCapabilityInterface(PluginCapabilityType::kCORE));
    auto const nameOf = [](auto const& x) {
        return std::string(x.getPluginNamespace()) + "::" + x.getPluginName() + " " + x.getPluginVersion();
    };
    CHECK(nameOf(core) == "trt_graphs::PackMask 1" && nameOf(creator()) == nameOf(core));
    CHECK(builds(plugin).getNbOutputs() == 1 && builds(plugin).getWorkspaceSize(nullptr, 2, nullptr, 1) == 0);
}

void fields() {
    CHECK(outputShape(fromFields({field("max_nodes", 33)})) == "B,M,2");
    CHECK(!fromFields({field("packed", 1)}) && logged.says("'max_nodes' is required"));
    CHECK(!creator().createPlugin(nullptr, nullptr, TensorRTPhase::kBUILD));
    CHECK(!create(0, 0) && logged.says("max_nodes is 0"));
    CHECK(!create(1025, 0) && logged.says("between 1 and 1024"));
    CHECK(!create(33, 2) && logged.says("packed is 2"));
    CHECK(!fromFields({field("max_node", 33)}) && logged.says("no field 'max_node'"));
    CHECK(!fromFields({field(std::string(999, 'x').c_str(), 33)}) && !fromFields({field(nullptr, 33)}));
    int64_t const wide = 33;
    for (PluginField const& wrong : {PluginField{"max_nodes", &wide, PluginFieldType::kINT64, 1},
                                     PluginField{"max_nodes", &wide, PluginFieldType::kINT32, 2},
                                     PluginField{"max_nodes", nullptr, PluginFieldType::kINT32, 1}}) {
        logged.last.clear();
        CHECK(!fromFields({wrong}) && logged.says("must be one int32"));
    }
    setLoggerFinder(nullptr);
    CHECK(!create(0, 0));
}

void shapes() {
    CHECK(outputShape(create(1, 0)) == "B,M,1" && outputShape(create(32, 0)) == "B,M,1");
    CHECK(outputShape(create(33, 1)) == "B*M,2" && outputShape(create(1024, 1)) == "B*M,32");
    CHECK(outputShape(create(33, 0), 2) == "refused" && logged.says("mask must have 3 axes"));
}

void formats() {
    Plugin const plugin = create(33, 0);
    DataType const right[]{DataType::kBOOL, DataType::kINT32, DataType::kINT32};
    DynamicPluginTensorDesc tensors[3]{};
    for (int32_t position = 0; position < 3; ++position) {
        for (DataType type : {DataType::kBOOL, DataType::kINT32, DataType::kINT64, DataType::kFLOAT}) {
            for (TensorFormat format : {TensorFormat::kCHW4, TensorFormat::kLINEAR}) {
                tensors[position].desc = {{}, type, format, 1.0f};
                bool const supported = type == right[position] && format == TensorFormat::kLINEAR;
                CHECK(builds(plugin).supportsFormatCombination(position, tensors, 2, 1) == supported);
            }
        }
    }
    CHECK(!builds(plugin).supportsFormatCombination(3, tensors, 2, 1));
    DataType output{};
    CHECK(builds(plugin).getOutputDataTypes(&output, 1, right, 2) == 0 && output == DataType::kINT32);
    CHECK(builds(plugin).getOutputDataTypes(&output, 1, right + 1, 2) != 0 && logged.says("mask must be bool"));
    CHECK(builds(plugin).getOutputDataTypes(&output, 1, right, 1) != 0 && logged.says("2 inputs"));
}

void limits() {
    Plugin const plugin = create(33, 0);
    auto const configure = [&](int64_t batch, int64_t nodes) {
        Dims const most{3, {batch, nodes, nodes}}, requests{1, {batch}};
        DynamicPluginTensorDesc const in[]{{tensor(DataType::kBOOL, {3, {-1, -1, -1}}), {3, {1, 1, 1}}, most, most},
                                           {tensor(DataType::kINT32, {1, {-1}}), {1, {1}}, requests, requests}};
        return builds(plugin).configurePlugin(in, 2, nullptr, 1) == 0;
    };
    CHECK(configure(4096, 33));
    CHECK(!configure(4097, 33) && logged.says("the limit is 4096"));
    CHECK(!configure(8, 34) && logged.says("max_nodes is 33"));

    auto const reshape = [&](Dims mask, int64_t requests) {
        PluginTensorDesc const in[]{tensor(DataType::kBOOL, mask), tensor(DataType::kINT32, {1, {requests}})};
        return runs(plugin).onShapeChange(in, 2, nullptr, 1) == 0;
    };
    CHECK(reshape({3, {2, 5, 5}}, 2));
    CHECK(!reshape({3, {2, 5, 6}}, 2) && logged.says("square"));
    CHECK(!reshape({3, {2, 5, 5}}, 3) && logged.says("lengths has 3"));
    CHECK(!reshape({3, {2, 34, 34}}, 2) && logged.says("34 nodes"));
}

void clones() {
    Plugin plugin = create(65, 1);
    plugin.reset(plugin->clone());  // each outlives its original
    plugin.reset(runs(plugin).attachToContext(nullptr));
    CHECK(outputShape(plugin) == "B*M,3");
    CHECK(*static_cast<int32_t const*>(runs(plugin).getFieldsToSerialize()->fields[0].data) == 65);
}

// Copies the fields out, to odd addresses, destroys the plugin, and makes another as a runtime does.
Plugin roundTrip(Plugin plugin) {
    PluginFieldCollection const& saved = *runs(plugin).getFieldsToSerialize();
    std::deque<std::string> plan;
    std::vector<PluginField> fields(saved.fields, saved.fields + saved.nbFields);
    for (PluginField& field : fields) {
        CHECK(field.type == PluginFieldType::kINT32);
        std::string const bytes(static_cast<char const*>(field.data), field.length * sizeof(int32_t));
        field.name = plan.emplace_back(field.name).c_str();
        field.data = plan.emplace_back(" " + bytes).data() + 1;
    }
    plugin.reset();
    return fromFields(fields, TensorRTPhase::kRUNTIME);
}

void serialisation() {
    CHECK(outputShape(roundTrip(create(65, 1))) == "B*M,3");
    CHECK(outputShape(roundTrip(roundTrip(create(64, 0)))) == "B,M,2");
}

void enqueue() {
    std::vector<uint8_t> const chains{1, 0, 0, 1, 1, 0, 1, 1, 1, 1, 0, 0, 1, 1, 0, 1, 1, 1};
    std::vector<int32_t> const lengths{2, 3};
    std::vector<int32_t> const expected[]{{1, 0, 3, 0, 0, 0, 1, 0, 3, 0, 7, 0}, {1, 0, 3, 0, 1, 0, 3, 0, 7, 0, 0, 0}};
    PluginTensorDesc const in[]{tensor(DataType::kBOOL, {3, {2, 3, 3}}), tensor(DataType::kINT32, {1, {2}})};
    for (int32_t packed : {0, 1}) {
        Plugin const plugin(runs(roundTrip(create(33, packed))).attachToContext(nullptr));
        PluginTensorDesc const out = tensor(DataType::kINT32, packed ? Dims{2, {6, 2}} : Dims{3, {2, 3, 2}});
        std::vector<int32_t> words(12, -1);
        void const* inputs[]{chains.data(), lengths.data()};
        void* const outputs[]{words.data()};
        CHECK(runs(plugin).onShapeChange(in, 2, &out, 1) == 0);
        CHECK(runs(plugin).enqueue(in, &out, inputs, outputs, nullptr, nullptr) == 0 && words == expected[packed]);
        inputs[0] = nullptr;
        CHECK(runs(plugin).enqueue(in, &out, inputs, outputs, nullptr, nullptr) != 0 && logged.says("launch failed"));
    }
}

}  // namespace

int main(int count, char** arguments) {
    std::map<std::string, void (*)()> const scenarios{
        {"identity", identity}, {"fields", fields}, {"shapes", shapes},   {"formats", formats},
        {"limits", limits},     {"clones", clones}, {"enqueue", enqueue}, {"serialisation", serialisation}};
    CHECK(count == 2);
    setLoggerFinder(&logged);
    scenarios.at(arguments[1])();
    std::puts("passed");
}
