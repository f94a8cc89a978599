// Written by keras-tcn-layers. Add these lines to the app module's build file.
android {
    defaultConfig { minSdk = 24 }
    // The model is memory-mapped, so it must be stored uncompressed.
    androidResources { noCompress += "tflite" }
}

dependencies {
    implementation("com.google.ai.edge.litert:litert:2.5.0")
    // Only for CompiledModel on a GPU; TcnModel does not need it.
    // implementation("com.google.ai.edge.litert:litert-gpu:2.5.0")
}
