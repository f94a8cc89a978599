import java.lang.reflect.AccessibleObject;
import java.lang.reflect.Constructor;
import java.lang.reflect.Field;
import java.lang.reflect.Method;
import java.nio.file.Files;
import java.nio.file.Path;
import org.json.JSONArray;
import org.json.JSONObject;

/**
 * Runs TcnModel's trigger on each line of the file arguments[0], which is metadata with an additional key, "calls".
 * Prints each call's events and active classes as JSON. Reflection avoids exporting a model for each line.
 */
public final class TriggerDriver {
  public static void main(String[] arguments) throws Exception {
    Class<?> type = Class.forName("tcn.TcnModel$Trigger");
    Constructor<?> constructor = type.getDeclaredConstructor(JSONObject.class);
    Method update = type.getDeclaredMethod("update", float[].class);
    Method pollEvent = type.getDeclaredMethod("pollEvent");
    Field isActive = type.getDeclaredField("isActive");
    AccessibleObject.setAccessible(new AccessibleObject[] {constructor, update, pollEvent, isActive}, true);
    for (String line : Files.readAllLines(Path.of(arguments[0]))) {
      JSONObject metadata = new JSONObject(line);
      Object trigger = constructor.newInstance(metadata);
      JSONArray calls = metadata.getJSONArray("calls");
      JSONArray results = new JSONArray();
      for (int call = 0; call < calls.length(); call++) {
        String[] fields = calls.getString(call).split(" ");
        float[] scores = new float[fields.length];
        for (int i = 0; i < scores.length; i++) scores[i] = Float.parseFloat(fields[i]);
        update.invoke(trigger, scores);
        JSONArray events = new JSONArray();
        for (int event; (event = (int) pollEvent.invoke(trigger)) >= 0; ) events.put(event);
        JSONArray activeClasses = new JSONArray();
        boolean[] flags = (boolean[]) isActive.get(trigger);
        for (int k = 0; k < flags.length; k++) {
          if (flags[k]) activeClasses.put(k);
        }
        results.put(new JSONArray().put(events).put(activeClasses));
      }
      System.out.println(results);
    }
  }
}
