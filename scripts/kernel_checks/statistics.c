// Compiles a kernel with the first Vulkan device's driver: `statistics KERNEL.spv BINDINGS`.
// It prints the driver's statistics, one NAME=VALUE on each line.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <vulkan/vulkan_core.h>

#define TYPE(name) .sType = VK_STRUCTURE_TYPE_##name
#define LOAD(name) PFN_##name name = (PFN_##name)vkGetDeviceProcAddr(device, #name)
#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fputs("failed: " #condition "\n", stderr), exit(1)))
#define CHECK(call) REQUIRE((call) == VK_SUCCESS)

enum { MAX_WORDS = 1 << 22, MAX_BINDINGS = 64, MAX_STATISTICS = 128 };

// Opens the device with all of its core features but robust buffer access, which Kiln turns off.
static VkDevice open_device(void) {
    VkApplicationInfo application = {TYPE(APPLICATION_INFO), .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo instance_info = {TYPE(INSTANCE_CREATE_INFO),
                                          .pApplicationInfo = &application};
    VkInstance instance;
    CHECK(vkCreateInstance(&instance_info, NULL, &instance));
    VkPhysicalDevice gpu;
    uint32_t count = 1;
    REQUIRE(vkEnumeratePhysicalDevices(instance, &count, &gpu) >= 0 && count == 1);

    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices = {
        TYPE(PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR)};
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics = {
        TYPE(PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR), &matrices};
    VkPhysicalDeviceVulkan13Features v13 = {TYPE(PHYSICAL_DEVICE_VULKAN_1_3_FEATURES), &statistics};
    VkPhysicalDeviceVulkan12Features v12 = {TYPE(PHYSICAL_DEVICE_VULKAN_1_2_FEATURES), &v13};
    VkPhysicalDeviceVulkan11Features v11 = {TYPE(PHYSICAL_DEVICE_VULKAN_1_1_FEATURES), &v12};
    VkPhysicalDeviceFeatures2 features = {TYPE(PHYSICAL_DEVICE_FEATURES_2), &v11};
    vkGetPhysicalDeviceFeatures2(gpu, &features);
    features.features.robustBufferAccess = VK_FALSE;
    matrices.cooperativeMatrixRobustBufferAccess = VK_FALSE;

    const char *extensions[] = {VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME,
                                VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME};
    VkDeviceQueueCreateInfo queue = {TYPE(DEVICE_QUEUE_CREATE_INFO), .queueCount = 1,
                                     .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo info = {TYPE(DEVICE_CREATE_INFO), &features,
                               .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = matrices.cooperativeMatrix ? 2 : 1,
                               .ppEnabledExtensionNames = extensions};
    VkDevice device;
    CHECK(vkCreateDevice(gpu, &info, NULL, &device));
    return device;
}

// Every kernel binds a uniform buffer, and then storage buffers.
static VkPipelineLayout create_layout(VkDevice device, uint32_t count) {
    VkDescriptorSetLayoutBinding bindings[MAX_BINDINGS];
    REQUIRE(count <= MAX_BINDINGS);
    for (uint32_t i = 0; i < count; i++) {
        VkDescriptorType type =
            i ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER : VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER;
        bindings[i] = (VkDescriptorSetLayoutBinding){i, type, 1, VK_SHADER_STAGE_COMPUTE_BIT};
    }
    VkDescriptorSetLayoutCreateInfo set_info = {TYPE(DESCRIPTOR_SET_LAYOUT_CREATE_INFO),
                                                .bindingCount = count, .pBindings = bindings};
    VkDescriptorSetLayout set;
    CHECK(vkCreateDescriptorSetLayout(device, &set_info, NULL, &set));
    VkPipelineLayoutCreateInfo info = {TYPE(PIPELINE_LAYOUT_CREATE_INFO), .setLayoutCount = 1,
                                       .pSetLayouts = &set};
    VkPipelineLayout layout;
    CHECK(vkCreatePipelineLayout(device, &info, NULL, &layout));
    return layout;
}

static VkPipeline compile(VkDevice device, const char *path, VkPipelineLayout layout) {
    static uint32_t words[MAX_WORDS];
    FILE *file = fopen(path, "rb");
    REQUIRE(file);
    VkShaderModuleCreateInfo module = {TYPE(SHADER_MODULE_CREATE_INFO), .pCode = words,
                                       .codeSize = fread(words, 1, sizeof words, file)};
    REQUIRE(feof(file));
    fclose(file);
    VkComputePipelineCreateInfo info = {
        TYPE(COMPUTE_PIPELINE_CREATE_INFO),
        .flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR,
        .stage = {TYPE(PIPELINE_SHADER_STAGE_CREATE_INFO), .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .pName = "main"},
        .layout = layout,
    };
    CHECK(vkCreateShaderModule(device, &module, NULL, &info.stage.module));
    VkPipeline pipeline;
    CHECK(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, NULL, &pipeline));
    return pipeline;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    VkDevice device = open_device();
    VkPipeline pipeline = compile(device, argv[1], create_layout(device, atoi(argv[2])));

    VkPipelineExecutableInfoKHR executable = {TYPE(PIPELINE_EXECUTABLE_INFO_KHR),
                                              .pipeline = pipeline};
    VkPipelineExecutableStatisticKHR statistics[MAX_STATISTICS];
    uint32_t count = MAX_STATISTICS;
    for (uint32_t i = 0; i < count; i++) {
        statistics[i] = (VkPipelineExecutableStatisticKHR){TYPE(PIPELINE_EXECUTABLE_STATISTIC_KHR)};
    }
    LOAD(vkGetPipelineExecutableStatisticsKHR);
    CHECK(vkGetPipelineExecutableStatisticsKHR(device, &executable, &count, statistics));
    for (uint32_t i = 0; i < count; i++) {
        if (statistics[i].format == VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR) {
            printf("%s=%" PRIu64 "\n", statistics[i].name, statistics[i].value.u64);
        }
    }
}
